import sys

from dsdecouple.command import main

sys.exit(main())
