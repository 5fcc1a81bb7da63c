"""Files of tensors, whatever they hold: checkpoints, calibrations or conditionings."""
