# One image for every role. Build it from the repository's root:
#
#   docker build -f deploy/Dockerfile -t dista .

FROM rust:1.100-bookworm AS build
ARG EXAMPLE=actors
WORKDIR /src
COPY . .
# For a program of your own, change this step so that it leaves /out/dista and /out/program.
RUN cargo build --release --locked --bin dista --example "$EXAMPLE" \
    && install -D target/release/dista /out/dista \
    && install -D "target/release/examples/$EXAMPLE" /out/program

FROM debian:bookworm-slim
RUN useradd --uid 10001 --create-home dista
COPY --from=build /out/ /usr/local/bin/
# A number, because Kubernetes cannot tell whether a name is root.
USER 10001
WORKDIR /home/dista
EXPOSE 6390
# No shell in between, so that SIGTERM reaches a worker and it drains.
CMD ["program"]
