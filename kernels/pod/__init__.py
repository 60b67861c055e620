"""What a sandbox runs only when it is a Kubernetes pod, where no backend can set it up from outside.

`loader` is the container's command. It gets this package on stdin and runs `confine`, which starts `main` or,
once for each image, `survey`.
"""
