fn main() -> std::process::ExitCode {
    tpud::cli::main()
}
