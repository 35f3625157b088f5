import sys

from torch_5d.cli import main

if __name__ == "__main__":
    sys.exit(main())
