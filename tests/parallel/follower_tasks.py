"""Tasks that tests send to follower processes. It imports little, because each follower imports it."""

import sys
from unittest.mock import patch

from trunkline.errors import StartupError
from trunkline.models.collectives import Collectives


def skip_all_reduces(module_name):
    """Return a patch under which the all-reduces that `module_name` requests do nothing."""
    all_reduce = Collectives.all_reduce

    def reduce_unless_skipped(self, x):
        if not sys._getframe(1).f_globals["__name__"].endswith(module_name):
            all_reduce(self, x)

    return patch.object(Collectives, "all_reduce", reduce_unless_skipped)


def fail_device_selection():
    return patch("trunkline.engine.factory.select_ops", side_effect=StartupError("no device"))


def run_next_task_with_patch(create_patch, connection):
    with create_patch():
        connection.recv()(connection)
