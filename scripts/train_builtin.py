from demo_pipeline.cli.train_builtin import main

if __name__ == "__main__":
    main()
