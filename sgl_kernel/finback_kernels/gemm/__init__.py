"""Linear layers: the GEMMs on quantised and plain weights, and the quantiser of their inputs."""
