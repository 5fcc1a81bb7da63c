"""The formats that the `algorithm` setting offers."""

from .formats import FORMATS

TABLE = {name: record for name, record in FORMATS.items() if record.published}
