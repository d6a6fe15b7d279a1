ARG BASE=base
FROM $BASE
# The second and third lines of packages are those whose programs E2B's desktop SDK runs.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
    chromium chromium-sandbox fonts-dejavu-core fonts-noto-color-emoji tigervnc-standalone-server novnc nginx \
    xfce4-session xfwm4 xfdesktop4 dbus-x11 xvfb x11vnc scrot xdotool \
    x11-utils x11-xserver-utils xdg-utils libgtk-3-bin net-tools \
 && apt-get clean && rm -rf /var/lib/apt/lists/* \
 && rm /etc/nginx/sites-enabled/default \
 && ln -s /usr/share/novnc /opt/noVNC
RUN echo WebBrowser=chromium >/etc/xdg/xfce4/helpers.rc
COPY xfwm4.xml keyboards.xml /etc/xdg/xfce4/xfconf/xfce-perchannel-xml/
COPY nginx.conf /opt/desktop/
COPY --chmod=755 start ready /opt/desktop/
COPY --chmod=755 Xvfb startxfce4 /usr/local/bin/
ENV DISPLAY=:0
# Only the browser's own user can have it open a page.
USER user
WORKDIR /home/user
