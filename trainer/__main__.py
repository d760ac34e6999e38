from trainer.launch.cli import main

main()
