from launcher import interrupts

with interrupts.quiet():
    from launcher.cli.app import main

    main()
