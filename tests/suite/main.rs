//! The library's tests, in one binary because each binary costs an emulator a boot.

mod rows;
