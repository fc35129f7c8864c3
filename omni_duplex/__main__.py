import sys

from omni_duplex.entrypoints.cli import main

if __name__ == "__main__":
    sys.exit(main())
