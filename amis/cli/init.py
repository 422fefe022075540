"""`amis init`: copies the examples out of the package."""

import shutil
from argparse import Namespace

from amis.cli import exit_codes
from amis.config.bundled_files import bundled
from amis.views import terminal
from amis.views.progress import say


def init(arguments: Namespace) -> int:
    for name in ("experiments", "templates"):
        for source in sorted(path for path in bundled(name).rglob("*") if path.is_file()):
            copy = arguments.folder / name / source.relative_to(bundled(name))
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
            elif copy.read_bytes() != source.read_bytes():
                say(f"kept your own {copy}")
    terminal.show(f"Next: amis run {arguments.folder / 'experiments' / 'quickstart.yaml'}")
    return exit_codes.DONE
