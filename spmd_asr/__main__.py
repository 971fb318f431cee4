import sys

from spmd_asr.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
