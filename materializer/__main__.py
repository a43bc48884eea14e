from materializer.cli import main

main()
