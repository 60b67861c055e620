"""The runsc backend: OCI bundles, run with no daemon, in cgroups that the server makes and checks."""
