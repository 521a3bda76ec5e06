from demo_pipeline.cli.benchmark import main

if __name__ == "__main__":
    main()
