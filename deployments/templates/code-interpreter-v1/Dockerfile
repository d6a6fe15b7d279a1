FROM base
ARG PACKAGES="matplotlib pandas"
RUN [ -z "$PACKAGES" ] || pip install --no-cache-dir --no-compile $PACKAGES
COPY *.py /opt/interpreter/
WORKDIR /home/user
