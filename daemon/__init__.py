"""The service: it runs the probes, keeps the store and answers on the socket."""
