"""The op contract, and the back ends that implement it."""
