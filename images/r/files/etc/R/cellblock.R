# What every R runs as it starts.

# R uses the user's library only if it exists. It is saved with the workspace, but not reported as a job's files.
local({
    library <- Sys.getenv("R_LIBS_USER")
    if (dir.create(library, recursive = TRUE, showWarnings = FALSE)) .libPaths(c(library, .libPaths()))
})

# R's own counts the lines of /proc/cpuinfo, which has the host's CPUs.
setHook(packageEvent("parallel", "onLoad"), function(...) {
    count <- function(all.tests = FALSE, logical = TRUE) length(parallel::mcaffinity())
    namespace <- asNamespace("parallel")
    unlockBinding("detectCores", namespace)
    assign("detectCores", count, namespace)
    lockBinding("detectCores", namespace)
})
