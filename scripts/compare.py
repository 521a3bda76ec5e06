from demo_pipeline.cli.compare import main

if __name__ == "__main__":
    main()
