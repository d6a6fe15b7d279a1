FROM base
ARG PACKAGES="matplotlib pandas"
RUN [ -z "$PACKAGES" ] || pip install --no-cache-dir --no-compile $PACKAGES
COPY *.py *.cjs kernel.bash /opt/interpreter/
WORKDIR /home/user
