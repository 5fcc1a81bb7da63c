"""ComfyUI's own nodes that take a MODEL and return one, with small models and inputs that suit them."""

from ..host import require_host

require_host()
