# Cross-builds for 64-bit Arm with Debian's gcc-aarch64-linux-gnu. .ci/run shows how to test the result under qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
