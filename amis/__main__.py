import sys

from amis.cli.main import main

sys.exit(main())
