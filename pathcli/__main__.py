from pathcli.cli.main import main

main()
