from ct_phase.cli import main

raise SystemExit(main())
