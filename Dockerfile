ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
# Linked statically, so that it runs on any base image or on none.
RUN cargo rustc --locked --release --bin outbox-relay -- -C target-feature=+crt-static

FROM ${RUNTIME_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/outbox-relay /usr/local/bin/
USER 65532:65532
ENV OUTBOX__HTTP__LISTEN=0.0.0.0:9464
EXPOSE 9464
HEALTHCHECK --interval=10s --timeout=5s CMD ["/usr/local/bin/outbox-relay", "healthcheck"]
ENTRYPOINT ["/usr/local/bin/outbox-relay"]
CMD ["run"]
