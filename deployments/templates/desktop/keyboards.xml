<?xml version="1.0" encoding="UTF-8"?>
<!-- On a busy host, a key that a program presses once would be typed twice. -->
<channel name="keyboards" version="1.0">
  <property name="Default" type="empty">
    <property name="KeyRepeat" type="bool" value="false"/>
  </property>
</channel>
