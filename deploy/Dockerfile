# From the repository's root: docker build --file deploy/Dockerfile --tag keepwhile .

FROM python:3.11-bookworm AS build
WORKDIR /source
COPY . .
RUN make wheel && python -m venv /opt/keepwhile && \
    /opt/keepwhile/bin/pip install --no-cache-dir "$(echo dist/keepwhile-*.whl)[postgres]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/keepwhile /opt/keepwhile
RUN useradd --uid 10001 --user-group --no-create-home keepwhile && \
    install -d -o keepwhile -g keepwhile /var/lib/keepwhile
ENV PATH=/opt/keepwhile/bin:$PATH \
    KEEPWHILE_DATA_DIR=/var/lib/keepwhile/data \
    KEEPWHILE_HOST=0.0.0.0
USER 10001:10001
WORKDIR /var/lib/keepwhile
VOLUME /var/lib/keepwhile
EXPOSE 5672 1883 61613 15672 5570
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m \
    CMD ["python", "-c", "import sys, http.client as h; c = h.HTTPConnection('127.0.0.1', 15672); c.request('GET', '/health/ready'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["keepwhile"]
CMD ["up"]
