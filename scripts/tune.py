from demo_pipeline.cli.tune import main

if __name__ == "__main__":
    main()
