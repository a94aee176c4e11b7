from normstack.launch.cli import main

main()
