from gemmweave.cli import main

main()
