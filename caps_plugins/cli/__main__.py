"""`python -m caps_plugins.cli`, which is how `torchrun -m` starts it."""

from caps_plugins.cli import main

raise SystemExit(main())
