from tenjit.cli import main

main()
