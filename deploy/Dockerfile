# From the top of the repository: docker build -f deploy/Dockerfile -t tpud .
FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY proto proto
COPY benches benches
COPY crates crates
COPY src src
RUN cargo build --release --locked --package tpud --package tpud-dra

# libtpu is not included. Mount it and set TPU_LIBRARY_PATH, or tpud leases from an assumed layout.
FROM debian:bookworm-slim
COPY --from=build /src/target/release/tpud /src/target/release/tpud-dra /usr/bin/
ENTRYPOINT ["tpud"]
CMD ["serve"]
