// A minimal Redis client, so that the example needs only the standard library. Use a full client in production.

package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"
)

const redisTimeout = 10 * time.Second

type redisClient struct {
	address    string
	mutex      sync.Mutex
	connection net.Conn
	reader     *bufio.Reader
}

// evalScript runs a Lua script that returns a string. It retries once on a new connection, so a script may run twice.
func (c *redisClient) evalScript(script string, keys []string, arguments ...any) (reply string, err error) {
	command := []any{"EVAL", script, len(keys)}
	for _, key := range keys {
		command = append(command, key)
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for attempt := 0; attempt < 2; attempt++ {
		if c.connection == nil {
			if c.connection, err = net.DialTimeout("tcp", c.address, redisTimeout); err != nil {
				return "", err
			}
			c.reader = bufio.NewReader(c.connection)
		}
		if reply, err = c.sendCommand(append(command, arguments...)); err == nil {
			break
		}
		c.connection.Close()
		c.connection = nil
	}
	return reply, err
}

func (c *redisClient) sendCommand(command []any) (string, error) {
	var message bytes.Buffer
	fmt.Fprintf(&message, "*%d\r\n", len(command))
	for _, argument := range command {
		text := fmt.Sprint(argument)
		fmt.Fprintf(&message, "$%d\r\n%s\r\n", len(text), text)
	}
	c.connection.SetDeadline(time.Now().Add(redisTimeout))
	if _, err := message.WriteTo(c.connection); err != nil {
		return "", err
	}
	header, err := c.reader.ReadString('\n')
	if err != nil {
		return "", err
	}
	length, err := strconv.Atoi(strings.TrimSpace(header[1:]))
	if header[0] != '$' || err != nil || length < 0 {
		return "", fmt.Errorf("redis replied %q; expected a string", header)
	}
	body := make([]byte, length+len("\r\n"))
	_, err = io.ReadFull(c.reader, body)
	return string(body[:length]), err
}
