import sys

from mlassay.cli.main import main

sys.exit(main())
