import sys

from rlkernel.cli.main import main

sys.exit(main())
