"""The runner, which takes any analysis over many inputs."""
