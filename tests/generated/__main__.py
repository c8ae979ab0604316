import sys

from tests.generated.runner import main

sys.exit(main())
