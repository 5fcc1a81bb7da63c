from support.fixtures import as_the_host_runs_nodes, server  # noqa: F401
from support.jobs import job, models, saved  # noqa: F401
