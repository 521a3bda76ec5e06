from demo_pipeline.cli.profile_layers import main

if __name__ == "__main__":
    main()
