import sys

from ffnkit._cli import main

sys.exit(main())
