from fastabs.cli.main import main

main()
