FROM base
RUN pip install --break-system-packages --no-cache-dir --no-compile pandas
WORKDIR /work
COPY serve.py /opt/
