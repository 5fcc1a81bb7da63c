from support.fixtures import as_the_host_runs_nodes, cluster, server  # noqa: F401
from support.frontend import either, session, ui  # noqa: F401
from support.jobs import job, models, saved  # noqa: F401
