from dflash_forge.cli.app import main

main()
