from sparkconsole.cli import main

main()
