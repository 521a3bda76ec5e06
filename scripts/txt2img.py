from demo_pipeline.cli.main import main

if __name__ == "__main__":
    main("txt2img")
