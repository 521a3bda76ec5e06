from demo_pipeline.cli.batch import main

if __name__ == "__main__":
    main()
