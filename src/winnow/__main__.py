from winnow.cli.dispatch import main

main()
