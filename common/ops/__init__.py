"""Platform-dependent operations. Only this package and `common.runtime` test the platform."""
